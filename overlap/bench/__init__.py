"""The measurements behind `overlap bench`."""
