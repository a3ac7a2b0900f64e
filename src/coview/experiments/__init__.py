"""The three experiments of Wang, Arora, Livescu and Bilmes (ICML 2015)."""
