"""The modules of suite.py. `catalog` lists the cases, with the setup function of each."""
