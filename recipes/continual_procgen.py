"""The full recipe, the same as `fmal-train`: python recipes/continual_procgen.py preset=demo"""

from fmal_torchrl.cli.train import main

if __name__ == "__main__":
    main()
