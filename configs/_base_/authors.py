# A `*_authors.py` recipe has three cosine cycles in the place of one. The options of the authors' scripts name that
# schedule, which is Vaze et al.'s, although their training loops never step it.
recipe_name = "authors"
