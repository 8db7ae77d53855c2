"""What a training loop calls between tasks: adaptation, consolidation and evaluation."""
