from bitnet_jax.cli import main

main()
