"""Sorts reviews, and says which ones the model is unsure of.

python examples/classify.py
"""

import llamaaddon

REVIEWS = ["A wonderful film. I loved every minute.", "Terrible, boring and far too long.", "It was a film."]
QUESTION = 'Review: "{}"\nIs this review positive or negative? Answer in one word.'

with llamaaddon.SyncEngine("hf:HuggingFaceTB/SmolLM2-360M-Instruct") as llm:
    for review in REVIEWS:
        probabilities = llm.classify(QUESTION.format(review), ["Positive", "Negative"])
        label, confidence = next(iter(probabilities.items()))
        print(f"{label if confidence > 0.8 else 'Unsure'} ({confidence:.0%}): {review}")
