"""A model that uses two tools to answer. It downloads 3.4 GB, and converts that once."""

import llamaaddon


def get_price(product: str) -> float:
    """Look up the price of one item of a product, in euros."""
    return {"lamp": 37.5, "chair": 84.0}[product.lower()]


def get_stock(product: str) -> int:
    """Look up how many items of a product are in stock."""
    return {"lamp": 12, "chair": 0}[product.lower()]


with llamaaddon.SyncEngine("hf:HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M") as llm:
    reply = llm.run(
        "What does a lamp cost, and how many are in stock?", tools=[get_price, get_stock], temperature=0
    )
    print(reply.text)
