"""What runs inside the checked script: it records the first steps, and then stops the script."""
