"""What every other part uses: checks, seeds, safe files, frames and options."""
