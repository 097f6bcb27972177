# Every method on cached features, sized for a CPU. Pass --data-root, and --background for the entropic loss.
configs = ["dinov2_folders"]
methods = "all"
seeds = [0, 1, 2]
