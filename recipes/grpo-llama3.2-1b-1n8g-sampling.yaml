defaults: base/math.yaml
model: {name: meta-llama/Llama-3.2-1B-Instruct}
parallel: {tensor: 2}
generation: {temperature: 0.8, top_p: 0.9, top_k: 50}
