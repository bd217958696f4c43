from PIL import Image, ImageDraw

import llamaaddon

sign = Image.new("RGB", (512, 256), "white")
ImageDraw.Draw(sign).text((90, 70), "HOTEL", "black", font_size=100)

with llamaaddon.SyncEngine("hf:HuggingFaceTB/SmolVLM-256M-Instruct", image_tokens=64) as llm:
    for question in "What word is this?", "What colour is the text?":
        answer = llm.chat([{"role": "user", "content": [sign, question]}], max_tokens=12, temperature=0)
        print(answer.text, answer.usage.cached_tokens)  # the second finds the picture in the cache
