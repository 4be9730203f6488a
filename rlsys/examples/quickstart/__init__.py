"""Pull a name, a city or an age out of a sentence, and answer in one word."""
