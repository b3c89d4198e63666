project: neighbour
store: ../.weightline/store
