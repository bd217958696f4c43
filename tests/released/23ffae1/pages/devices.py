import llamaaddon

report = llamaaddon.probe()
for device in report["devices"]:
    print(device["name"], device["kind"], device["backend"], device["free"], device["total"])
print(report["backends"]["cuda"])

from llamaaddon.devices import estimate_offloaded

path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
estimate = estimate_offloaded(path, {}, {"contextSize": 4096})
print(estimate["fits"], estimate["offloaded_layers"], estimate["devices"]["CPU"])
