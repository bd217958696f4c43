// Writes tests/data/node-results.json: the members of node-llama-cpp's addon, and its answers to some calls.
//
//   npm install --prefix FOLDER --ignore-scripts node-llama-cpp@3.22.3 typescript@5
//   PYTHONPATH=tests python tests/addon/node_models.py FOLDER
//   node tests/addon/record_node.cjs FOLDER
//
// Each call is a line that is both JavaScript and Python, so test_node_record.py runs the same text.
const fs = require("fs"), path = require("path");

const folder = path.resolve(process.argv[2]), modules = path.join(folder, "node_modules");
const binaries = path.join(modules, "@node-llama-cpp/linux-x64/bins/linux-x64");
const addon = require(path.join(binaries, "llama-addon.node")), ts = require(path.join(modules, "typescript"));

const open = (name, options = "") => [
    `model = AddonModel(file("${name}"), {"gpuLayers": 0})`, "model.init()",
    `context = AddonContext(model, {"contextSize": 2048, "batchSize": 64, "sequences": 2, "threads": 1${options}})`,
    "context.init()", "sampler = AddonSampler(model)", "sampler.applyConfig({})",
];
// Tokens `from` to `to` of one fixed text, and then the likeliest logits.
const decode = (sequence, position, from, to) => [
    `context.initBatch(${to - from})`,
    `context.addToBatch(${sequence}, ${position}, text(${from}, ${to}), u32([${to - from - 1}]))`,
    "context.decodeBatch()",
];
const probe = (sequence, position) => [
    ...decode(sequence, position, 900, 901), "context.sampleToken(0, sampler, false, false, [[], false, false, false, 3])",
];
const grow = (sequence, from, to) => Array.from({length: (to - from) / 50}, (_, step) => from + 50 * step)
    .flatMap((start) => decode(sequence, start, start, start + 50));

const rewinding = (name) => [
    ...open(name),
    "point = AddonContextSequenceCheckpoint()", "[point.size, point.minPos, point.maxPos]",
    "point.init(context, 0)", "[point.size, point.minPos, point.maxPos]",
    "context.restoreCheckpoint(point, 0, 0)", "context.restoreCheckpoint(point, -1, 0)",
    ...decode(0, 0, 0, 50), "point.init(context, 0)", "[point.size > 0, point.minPos, point.maxPos]",
    ...grow(0, 50, 400),
    "context.restoreCheckpoint(point, 49, 0)", "context.getSequenceKvCacheMaxPosition(0)", ...probe(0, 50),
    "context.copySequenceStateFromOtherSequence(1, 0)", ...probe(1, 51), ...probe(0, 51),
    "context.restoreCheckpoint(point, 49, 1)", ...probe(1, 50),
    ...(name === "window" ? [] : ["context.restoreCheckpoint(point, 40, 1)"]),
    "context.disposeSequence(1)", "context.copySequenceStateFromOtherSequence(0, 1)",
    "context.getSequenceKvCacheMaxPosition(0)",
    "point.dispose()", "[point.size, point.minPos, point.maxPos]", "context.restoreCheckpoint(point, 49, 0)",
];
const planning = (source) => [
    "metadata = AddonGgufMetadata()", `metadata.init(${source})`,
    'model = AddonModel("", {"gpuLayers": 0, "noAlloc": true})', "model.init(metadata)", "metadata.dispose()",
    "[model.getTrainContextSize(), model.getEmbeddingVectorSize(), model.tokenEos()]", 'model.tokenize("Hi", false)',
];
const sizes = (name, options) => [
    `model = AddonModel(file("${name}"), {"gpuLayers": 0, "useMmap": false${options}})`, "model.init()",
    "model.getMemoryBreakdown()", "model.getTotalParameters()",
    ...[256, 8192].flatMap((size) => [
        `context${size} = AddonContext(model, {"contextSize": ${size}, "batchSize": 1})`, `context${size}.init()`,
    ]),
    'context8192.getMemoryBreakdown()["cpuRam"] - context256.getMemoryBreakdown()["cpuRam"]',
    'context8192.getMemoryBreakdown()["gpuVram"]',
];
const render = (template, items) => `AddonJinjaRenderer(${JSON.stringify(template)}).render(${items ? JSON.stringify(items) : ""})`;
const messages = [{role: "system", content: " Be brief. "}, {role: "user", content: "naïve <b> 猫\u0000"}];

const scenarios = {
    types: [
        ...['"F32"', '"F16"', '"BF16"', '"Q8_0"', '"Q4_K"', '"IQ4_NL"', '"MXFP4"', '"q8_0"', '"Q4_2"', '""', 0, 8, 4, -1, 1000]
            .map((type) => `getGgmlType(${type})`),
    ],
    environment: [
        'setEnv("LLAMAADDON_RECORDED", "1")', 'setEnv("LLAMAADDON_RECORDED", "2", false)', 'setEnv("LLAMAADDON_RECORDED")',
        'setEnv("LLAMAADDON_RECORDED", null)', 'setEnv("A=B", "1")', 'setEnv("", "1")', 'setEnv("A=B")',
    ],
    unknown: ['""', '"LLAMA"', '"(unknown)"', '"none"']
        .map((name) => `[getIsArchSupported(${name}), getIsArchRecurrent(${name}), getIsArchHybrid(${name})]`),
    templates: [
        render("Hello {{ name }}!", {name: "you"}), render("plain\n"), render(""), render("[{{ absent }}]"),
        render("{% for m in messages %}<{{ m.role | upper }}>{{ m.content | trim }}{{ '' if loop.last else '\n' }}{% endfor %}", {messages}),
        render("{{ messages | tojson }} {{ messages[1] | tojson(indent=1) }}", {messages}),
        render("{{ a + 1 }} {{ b * 2 }} {{ c }} {{ d is none }} {{ e | length }} {{ e[1:] | join('-') }}", {a: 1, b: 1.25, c: true, d: null, e: [1, 2, 3]}),
        render("{% for key, value in map.items() %}{{ key }}={{ value }};{% endfor %}", {map: {z: 1, a: 2}}),
        render("{% set n = namespace(sum=0) %}\n  {% for i in range(4) %}\n{% set n.sum = n.sum + i %}\n  {% endfor %}\n{{- n.sum }}"),
        render("{% macro twice(x) %}{{ x }}{{ x }}{% endmacro %}{% filter upper %}{{ twice(word) }}{% endfilter %}", {word: "{{ a }}"}),
        render("{{ raise_exception('no') }}"), render("{% if %}"), render("{{ 1 | absent }}"),
    ],
    logits: [
        ...open("smol"), "context.initBatch(5)",
        'context.addToBatch(0, 0, model.tokenize("The capital of France is", false), u32([4]))', "context.decodeBatch()",
        ...["false, false, [[], false, false, false, 3], true", "false, true, [[30, 260, 198], false, false, false, 0], false",
            "false, false, [[30], false, false, true, 0]", "false, false, false, true",
            "false, false, [[30], true, false, false, 0]", "false, false, [[7042], false, false, false, 2]",
        ].map((asked) => `context.sampleToken(4, sampler, ${asked})`),
        'sampler.applyConfig({"tokenBiasKeys": u32([3807]), "tokenBiasValues": f32([5])})',
        "context.sampleToken(4, sampler, false, true, [[3807, 7042], false, false, false, 0], true)",
        'sampler.applyConfig({"temperature": 0.5, "topK": 4, "tokenBiasKeys": u32([7042]), "tokenBiasValues": f32([3]), "seed": 1})',
        "context.sampleToken(4, sampler, true, true, true, true)",
        "context.sampleToken(4, sampler, false, false, [[260, 30], false, false, false, 0])",
    ],
    ...Object.fromEntries(["plain", "window", "hybrid", "recurrent"].map((name) => [`checkpoints of ${name}`, rewinding(name)])),
    ...Object.fromEntries([[1, 1, '"auto"'], [0, 1, false], [8, 1, false], [1, 8, true], [8, 0, '"auto"'], [30, 8, true]].map(([keys, values, flash]) => [
        `keys ${keys}, values ${values}, flash ${flash}`.replaceAll('"', ""),
        [...open("plain", `, "kvCacheKeyType": ${keys}, "kvCacheValueType": ${values}, "flashAttention": ${flash}`),
            ...decode(0, 0, 0, 50), ...probe(0, 50), "context.getStateSize()"],
    ])),
    "memory": sizes("smol", ""),
    "memory without allocating": sizes("smol", ', "noAlloc": true, "lazyMode": "auto"'),
    "memory of a hybrid": sizes("hybrid", ', "lazyMode": true'),
    "metadata from a path": planning('[file("plain")]'),
    "metadata from bytes": planning('[head("smol", 4000000)]'),
    "metadata from a split model": planning('[file("split-00001-of-00002")]'),
    "metadata from its parts": planning('[head("split-00001-of-00002", 20000), file("split-00002-of-00002")]'),
    "refused metadata": [
        "metadata = AddonGgufMetadata()",
        ...["[]", '[head("plain", 100)]', '[file("absent")]', '[head("split-00001-of-00002", 20000)]',
            '[file("split-00002-of-00002"), file("split-00001-of-00002")]', '[file("plain")]',
        ].map((source) => `metadata.init(${source})`),
        'AddonModel(file("plain"), {}).init(metadata)', "metadata.dispose()", 'metadata.init([file("plain")])',
    ],
};

// For each owner, its members: a method's parameters and whether it is awaited, or null for a property or an option.
function members() {
    const file = path.join(modules, "node-llama-cpp/dist/bindings/AddonTypes.d.ts"), found = {};
    const list = (owner, type) => {
        const literals = ts.isIntersectionTypeNode(type) ? type.types : [type];
        for (const member of literals.flatMap((each) => each.members ?? [])) {
            const name = member.name?.getText() ?? "new";
            if (name === "__brand") continue;
            const takes = member.parameters?.map((each) => each.name.getText());
            const awaited = member.type.getText().startsWith("Promise");
            if (member.type.members?.some(ts.isConstructSignatureDeclaration)) {
                list(name, member.type);
                continue;
            }
            const isMethod = takes && !ts.isGetAccessor(member) && !owner.endsWith("Params");
            if (!(name === "new" && found[owner]?.new)) (found[owner] ??= {})[name] = isMethod ? {takes, awaited} : null;
            for (const each of member.parameters ?? []) if (!ts.isUnionTypeNode(each.type)) list(`${owner}Params`, each.type);
        }
    };
    for (const each of ts.createSourceFile(file, fs.readFileSync(file, "utf8"), ts.ScriptTarget.Latest, true).statements) {
        if (/^(Addon|Binding)/.test(each.name?.text)) list(each.name.text, each.type);
    }
    return found;
}

async function answers(lines) {
    const file = (name) => path.join(folder, `${name}.gguf`);
    const scope = {
        file, head: (name, size) => fs.readFileSync(file(name)).subarray(0, size),
        u32: (values) => Uint32Array.from(values), f32: (values) => Float32Array.from(values),
        text: (from, to) => Uint32Array.from({length: to - from}, (_, index) => (from + index) * 37 % 251),
    };
    for (const name of Object.getOwnPropertyNames(addon)) {
        scope[name] = name.startsWith("Addon") ? (...given) => new addon[name](...given) : addon[name];
    }
    const found = [];
    for (const line of lines) {
        const [, name, expression] = line.match(/^(?:(\w+) = )?(.*)$/);
        try {
            const value = await Function(...Object.keys(scope), `return ${expression}`)(...Object.values(scope));
            if (name) scope[name] = value;
            found.push([line, name ? null : ArrayBuffer.isView(value) ? [...value] : value ?? null]);
        } catch (error) {
            found.push([line, {error: true}]);
        }
    }
    return found;
}

async function main() {
    addon.setLoggerLogLevel(0);
    addon.loadBackends(binaries);
    await addon.init();
    const rounded = (_, value) => typeof value === "number" && !Number.isInteger(value) ? +value.toFixed(4) : value;
    const rows = (entries) => entries.map((entry) => `\n   ${JSON.stringify(entry, rounded)}`).join(",");
    const fields = (pairs) => pairs.map(([name, text]) => `\n  ${JSON.stringify(name)}: ${text}`).join(",");
    const architectures = addon.getAllArchs().filter(addon.getIsArchSupported), recorded = [];
    for (const [name, lines] of Object.entries(scenarios)) recorded.push([name, `[${rows(await answers(lines))}]`]);
    const {version} = JSON.parse(fs.readFileSync(path.join(modules, "node-llama-cpp/package.json")));
    fs.writeFileSync(path.join(__dirname, "../data/node-results.json"), `{
 "source": "node-llama-cpp ${version} native addon, x86-64 CPU",
 "members": {${fields(Object.entries(members()).map(([name, found]) => [name, JSON.stringify(found)]))}},
 "architectures": {${fields([["all", Boolean], ["recurrent", addon.getIsArchRecurrent], ["hybrid", addon.getIsArchHybrid]]
        .map(([name, is]) => [name, JSON.stringify(architectures.filter((each) => is(each)))]))}},
 "system memory": ${JSON.stringify(Object.keys(await addon.getSystemMemoryInfo()))},
 "scenarios": {${fields(recorded)}}
}\n`);
}

main();
