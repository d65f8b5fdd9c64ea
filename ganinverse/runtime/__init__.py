"""Input checks, seeds, devices and progress bars: what every other layer needs."""
