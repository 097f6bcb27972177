"""Every workaround for the age of the mm stack. Nothing else in the package patches anything."""

import warnings

# mmcv-lite has no compiled operators and says so at each start; nothing here uses them.
warnings.filterwarnings("ignore", message="Fail to import ``MultiScaleDeformableAttention``")
