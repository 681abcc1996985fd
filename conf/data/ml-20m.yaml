# MovieLens 20M (GroupLens; Harper and Konstan, 2015). Not for commercial use.
defaults: [events]

ties: file
repeats: mask
source:
  name: ml-20m
  url: https://files.grouplens.org/datasets/movielens/ml-20m.zip
  sha256: 96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3
  events: ratings.csv
  items: movies.csv
