"""Compare arms over seeds: python -m experiments.ablate --config FILE_OR_PRESET [key=value ...]"""

from bitnet_jax.cli.ablate import main

if __name__ == "__main__":
    main()
