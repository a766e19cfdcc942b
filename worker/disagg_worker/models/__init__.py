"""Model families over shared layers. Only `decoder` imports torch."""
