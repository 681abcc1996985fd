# MovieLens 1M (GroupLens; Harper and Konstan, 2015). Not for commercial use.
defaults: [events]

ties: file
repeats: mask
user: "0"
item: "1"
time: "3"
encoding: latin-1
source:
  name: ml-1m
  url: https://files.grouplens.org/datasets/movielens/ml-1m.zip
  sha256: a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20
  events: ratings.dat
  items: movies.dat
