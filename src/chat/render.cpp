// Renders a template with llama.cpp's own Jinja, and nothing but the given variables.

#include "jinja/parser.h"
#include "jinja/runtime.h"
#include "wrapper.hpp"

namespace chat {
namespace {

common_json render(const common_json& request) {
    const std::string source = request.at("template");
    const jinja::program program = jinja::parse_from_tokens(jinja::lexer().tokenize(source));
    if (request.at("variables").is_null()) return {{"text", ""}};
    jinja::context context(source);
    jinja::global_from_json(context, request.at("variables"), false);
    const jinja::value results = jinja::runtime(context).execute(program);
    return {{"text", jinja::runtime::gather_string_parts(results)->as_string().str()}};
}

}  // namespace
}  // namespace chat

const char* llamaaddon_format_render(const char* request) {
    return chat::answer([&] { return chat::render(common_json::parse(request)); });
}
