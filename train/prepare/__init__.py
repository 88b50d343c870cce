"""From raw IMC and H&E slides to the pairs that training reads."""
