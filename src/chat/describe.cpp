// What llama.cpp makes of a chat template and a set of tools.

#include "wrapper.hpp"

namespace chat {
namespace {

common_chat_templates_ptr compile(const common_json& request) {
    const std::string source = request.at("template");
    if (source.empty() || source == "chatml") throw std::invalid_argument("this is not a template");
    auto templates = common_chat_templates_init(nullptr, source, request.at("bos"), request.at("eos"));
    common_peg_tokens specials;
    for (const auto& pair : request.at("specials")) {
        const std::string spelling = pair[0];
        specials.ids.emplace(spelling, pair[1].get<int>());
        specials.tokens.emplace(pair[1].get<int>(), common_peg_token{spelling, LLAMA_TOKEN_ATTR_CONTROL});
    }
    common_chat_templates_set_specials(templates.get(), std::move(specials));
    return templates;
}

common_chat_templates_inputs inputs_of(const common_json& request, const common_json& capabilities) {
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(request.at("tools"));
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(request.at("tool_choice"));
    inputs.parallel_tool_calls =
        request.at("parallel").get<bool>() && capabilities.at("supports_parallel_tool_calls").get<bool>();
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;  // which means "apart from the content"
    inputs.enable_thinking = request.at("enable_thinking").get<bool>();
    for (const auto& [name, value] : request.at("variables").items()) inputs.chat_template_kwargs[name] = value.dump();
    return inputs;
}

// Many templates fail on schemas that their authors did not foresee. The parser and the grammar do not come from
// the prompt, so it can do without the parameters.
common_chat_params params_of(const common_chat_templates& templates, common_chat_templates_inputs& inputs) try {
    return common_chat_templates_apply(&templates, inputs);
} catch (const std::exception&) {
    if (inputs.tools.empty()) throw;
    std::vector<common_chat_tool> bare = inputs.tools;
    for (common_chat_tool& tool : bare) tool.parameters = R"({"type": "object", "properties": {}, "required": []})";
    inputs.chat_template_kwargs["tools"] = common_chat_tools_to_json_oaicompat(bare).dump();
    return common_chat_templates_apply(&templates, inputs);
}

// How an answer with this reasoning and content begins, or nothing if the format cannot say.
std::string sample_of(const common_chat_templates& templates, common_chat_templates_inputs inputs,
                      const common_json& sample) {
    inputs.messages.push_back(common_chat_msgs_parse_oaicompat(common_json::array({sample})).at(0));
    inputs.continue_final_message = COMMON_CHAT_CONTINUATION_CONTENT;
    try {
        return common_chat_templates_apply(&templates, inputs).generation_prompt;
    } catch (const std::exception&) {
        return "";
    }
}

common_json describe(const common_json& request) {
    const auto templates = compile(request);
    const common_json capabilities = common_chat_templates_get_caps(templates.get());
    auto inputs = inputs_of(request, capabilities);
    const common_chat_params made = params_of(*templates, inputs);

    common_json words = common_json::array(), patterns = common_json::array();
    for (const auto& trigger : made.grammar_triggers) {
        if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL) {
            patterns.push_back("^(?:" + trigger.value + ")$");
        } else {
            (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN ? patterns : words).push_back(trigger.value);
        }
    }
    common_json parser = save(made.parser);
    parser["format"] = int(made.format);
    return {
        {"capabilities", capabilities},
        {"prompt", made.prompt.str()},
        {"generation_prompt", made.generation_prompt},
        {"grammar", made.grammar},
        {"lazy", made.grammar_lazy},
        {"trigger_words", words},
        {"trigger_patterns", patterns},
        {"preserved", made.preserved_tokens},
        {"stops", made.additional_stops},
        {"thinking_start", made.thinking_start_tag},
        {"thinking_ends", made.thinking_end_tags},
        {"sample", sample_of(*templates, inputs, request.at("sample"))},
        {"parser", parser},
    };
}

}  // namespace
}  // namespace chat

const char* llamaaddon_format_describe(const char* request) {
    return chat::answer([&] { return chat::describe(common_json::parse(request)); });
}
