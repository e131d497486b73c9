"""The engines that can run a layout, one file each."""
