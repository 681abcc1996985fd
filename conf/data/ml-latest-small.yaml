# The small MovieLens set of 2018 (GroupLens; Harper and Konstan, 2015). Not for commercial use.
defaults: [events]

ties: file
repeats: mask
source:
  name: ml-latest-small
  url: https://files.grouplens.org/datasets/movielens/ml-latest-small.zip
  sha256: 696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436
  events: ratings.csv
  items: movies.csv
