"""Train a model: python -m experiments.run --config FILE_OR_PRESET [key=value ...]"""

import sys

from bitnet_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
