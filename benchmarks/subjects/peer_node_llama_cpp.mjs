// node-llama-cpp as a subject, through its token iterator. The argument is its npm prefix. See protocol.py.

import {readFileSync} from "node:fs";
import {join} from "node:path";
import {createInterface} from "node:readline";
import {pathToFileURL} from "node:url";

const folder = join(process.argv[2], "node_modules", "node-llama-cpp");
const {getLlama, InputLookupTokenPredictor, LlamaGrammarEvaluationState} =
    await import(pathToFileURL(join(folder, "dist", "index.js")));
const grammars = new Map();
let llama, model, sequences;

async function load(setup) {
    llama = await getLlama({gpu: false, build: "never", maxThreads: setup.threads});
    model = await llama.loadModel({modelPath: setup.model});
    const context = await model.createContext({
        contextSize: setup.context_size,
        sequences: setup.sequences,
        threads: setup.threads,
        flashAttention: true
    });
    const predictor = () =>
        new InputLookupTokenPredictor({patternLength: {min: 1, max: 3}, predictionLength: {max: setup.guesses}});
    sequences = Array.from({length: setup.sequences}, () =>
        context.getSequence(setup.guesses ? {tokenPredictor: predictor()} : {}));
    return {version: JSON.parse(readFileSync(join(folder, "package.json"))).version, system: llama.systemInfo};
}

async function compile({grammar, schema}) {
    const key = JSON.stringify(grammar ?? schema);
    if (key !== undefined && !grammars.has(key))
        grammars.set(key, await (schema ? llama.createGrammarForJsonSchema(schema) : llama.createGrammar({grammar})));
    return grammars.get(key);
}

async function stream(sequence, prompt, job, grammar) {
    const tokens = [];
    sequence.tokenPredictor?.updateInputTokens(prompt); // or it guesses nothing
    for await (const token of sequence.evaluate(prompt, {
        temperature: job.sampling.temperature,
        topK: job.sampling.top_k,
        topP: job.sampling.top_p,
        minP: 0,
        seed: 1,
        yieldEogToken: grammar === undefined,
        grammarEvaluationState: grammar && new LlamaGrammarEvaluationState({model, grammar})
    })) {
        // Its schema grammar pads a finished value with blank lines, and leaves stopping to the caller.
        if (tokens.push(token) === job.tokens || (job.schema && isComplete(model.detokenize(tokens))))
            break;
    }
    return {tokens: tokens.length, text: model.detokenize(tokens)};
}

function isComplete(text) {
    try {
        return text.trimEnd().endsWith("}") && JSON.parse(text) !== undefined;
    } catch {
        return false;
    }
}

async function generate(job) {
    const grammar = await compile(job);
    await Promise.all(sequences.map((sequence) => sequence.clearHistory()));
    const start = performance.now();
    const results = await Promise.all(job.prompts.map((prompt, i) => stream(sequences[i], prompt, job, grammar)));
    const seconds = (performance.now() - start) / 1000;
    const {validated, refuted} = sequences[0].tokenPredictions;
    if (sequences[0].tokenPredictor && job.tokens > 32 && validated + refuted === 0)
        throw new Error("it made no guess");
    return {seconds, tokens: results.reduce((sum, result) => sum + result.tokens, 0), text: results[0].text};
}

for await (const line of createInterface({input: process.stdin})) {
    const message = JSON.parse(line);
    console.log(`\n= ${JSON.stringify(await (model === undefined ? load(message) : generate(message)))}`);
}
await llama?.dispose();
