"""The three forms of data that an objective can take: how a step's batch is made, and what validation measures."""
