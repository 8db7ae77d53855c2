"""The equations of FMAL as functions, and a loss module over each."""
