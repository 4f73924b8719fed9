// Reads one kernel out of a PTX module.
#include <algorithm>
#include <bit>
#include <regex>
#include <set>
#include <sstream>

#include "program.h"

using std::string;

bool Instruction::has(const string& word) const { return std::ranges::count(words, word); }

bool Instruction::has_prefix(const string& prefix) const {
  return std::ranges::any_of(words, [&](auto& word) { return word.starts_with(prefix); });
}

std::vector<string> Instruction::types() const {
  static const std::set<string> known = {"pred", "b8",     "u8",   "s8",    "b16", "u16",   "s16",  "b32",
                                         "u32",  "s32",    "b64",  "u64",   "s64", "f16",   "f32",  "f16x2",
                                         "bf16", "bf16x2", "tf32", "f32x2", "f64", "s16x2", "u16x2"};
  std::vector<string> found;
  std::ranges::copy_if(words, std::back_inserter(found), [](auto& word) { return known.contains(word); });
  return found;
}

namespace {

bool in_name(char c) { return isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.'; }

std::vector<string> tokens_of(const string& text) {
  std::vector<string> tokens;
  for (size_t i = 0; i < text.size();) {
    const size_t start = i;
    while (i < text.size() && (in_name(text[i]) || !text.compare(i, 2, "::"))) i += text[i] == ':' ? 2 : 1;
    if (i == start && isspace(text[i++])) continue;
    tokens.push_back(text.substr(start, i - start));
  }
  return tokens;
}

int round_up(int x, int to) { return (x + to - 1) / to * to; }

struct Variable {
  string name;
  int bytes = 1, alignment = 0;

  // From the tokens of, say, `.shared .align 8 .b8 name[64]`.
  explicit Variable(const std::vector<string>& tokens) {
    static const std::regex type(R"(\.[busf](\d+))");
    std::smatch bits;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (tokens[i] == ".align") alignment = std::stoi(tokens[++i]);
      else if (std::regex_match(tokens[i], bits, type)) bytes = std::stoi(bits[1]) / 8;
      else if (tokens[i] == "[") bytes *= atoi(tokens[i + 1].c_str()), i = tokens.size();
      else if (tokens[i][0] != '.') name = tokens[i], alignment = std::max(alignment, bytes);
    }
  }
};

class Parser {
 public:
  Parser(const string& ptx, Kernel& kernel) : kernel(kernel) {
    const size_t entry = ptx.find(".entry " + kernel.name + "(");
    if (entry == string::npos) throw Fault("the module has no kernel " + kernel.name);
    const size_t open = ptx.find('(', entry), close = ptx.find(')', open), body = ptx.find("\n{", close);
    read_file_names(ptx);
    read_parameters(ptx.substr(open + 1, close - open - 1));
    read_bounds(tokens_of(ptx.substr(close, body - close)));
    std::istringstream header(ptx.substr(0, ptx.find(".entry ")));
    for (string line; getline(header, line);)
      if (line.find(".shared ") != string::npos) declare_shared(tokens_of(line.substr(0, line.find(';'))));
    read_body(ptx, body + 1);
    for (auto [index, scope, label] : jumps) {
      while (scope >= 0 && !scopes[scope].labels.contains(label)) scope = scopes[scope].parent;
      if (scope < 0) throw Fault("there is no label " + label);
      kernel.code[index].target = scopes[scope].labels[label];
    }
  }

 private:
  struct Scope {
    int parent;
    std::map<string, bool> declared;  // whether it is wide, by name or by the prefix of a numbered family
    std::map<string, Operand> registers;
    std::map<string, int> labels;
  };
  struct Jump {
    size_t index;
    int scope;
    string label;
  };

  Kernel& kernel;
  std::vector<Scope> scopes;
  std::vector<Jump> jumps;
  std::map<string, int64_t> symbols;
  std::set<string> dynamic_arrays;
  std::map<string, string> files;
  std::vector<string> tokens;
  size_t next = 0;
  int scope = -1;
  string source;

  void read_file_names(const string& ptx) {
    for (size_t at = 0; (at = ptx.find(".file", at)) != string::npos; ++at) {
      const size_t open = ptx.find('"', at), close = ptx.find('"', open + 1);
      const string path = ptx.substr(open + 1, close - open - 1);
      files[std::to_string(atoi(&ptx[at + 6]))] = path.substr(path.rfind('/') + 1);
    }
  }

  void read_parameters(const string& list) {
    std::istringstream stream(list);
    for (string text; getline(stream, text, ',');) {
      const Variable parameter(tokens_of(text));
      if (parameter.name.empty()) continue;
      const int offset = round_up(kernel.argument_bytes, parameter.alignment);
      kernel.parameters.push_back({offset, parameter.bytes});
      kernel.argument_bytes = offset + parameter.bytes;
      symbols[parameter.name] = reinterpret_cast<int64_t>(kernel.arguments + offset);
    }
    if (kernel.argument_bytes > int(sizeof kernel.arguments)) throw Fault("the arguments exceed 4 KiB");
  }

  void read_bounds(const std::vector<string>& words) {
    for (size_t i = 0; i < words.size(); ++i) {
      if (words[i] == ".reqntid") kernel.required_threads = std::stoi(words[i + 1]);
      if (words[i] == ".maxntid") kernel.most_threads = std::stoi(words[i + 1]);
    }
  }

  void declare_shared(const std::vector<string>& words) {
    const Variable array(words);
    if (words[0] == ".extern") return void(dynamic_arrays.insert(array.name));
    const int offset = round_up(kernel.static_shared, array.alignment);
    symbols[array.name] = Kernel::kSharedBase + offset;
    kernel.static_shared = offset + array.bytes;
    kernel.dynamic_start = Kernel::kSharedBase + round_up(kernel.static_shared, 1024);
  }

  void read_body(const string& ptx, size_t at) {
    do {
      const size_t end = ptx.find('\n', at);
      const string line = ptx.substr(at, end - at);
      at = end + 1;
      const auto words = tokens_of(line.substr(0, line.find("//")));
      if (!words.empty() && words[0] == ".loc") read_location(words);
      else
        for (const string& word : words) take(word);
    } while (scope >= 0);
  }

  // A line of Triton's own library is charged to its caller.
  void read_location(const std::vector<string>& words) {
    auto place = words.begin();
    if (files[place[1]] == "standard.py") place = std::ranges::find(words, "inlined_at");
    if (place != words.end() && place[2] != "0" && files[place[1]] != "standard.py")
      source = files[place[1]] + ":" + place[2];
  }

  void take(const string& word) {
    if (tokens.empty() && word == "{") {
      scopes.push_back({scope});
      scope = scopes.size() - 1;
    } else if (tokens.empty() && word == "}") {
      scope = scopes[scope].parent;
    } else if (word == ":") {
      scopes[scope].labels[tokens[0]] = kernel.code.size();
      tokens.clear();
    } else if (word != ";") {
      tokens.push_back(word);
    } else if (!tokens.empty()) {
      if (tokens[0].starts_with(".reg")) declare_registers();
      else if (tokens[0] == ".shared") declare_shared(tokens);
      else if (tokens[0][0] != '.') read_instruction();
      tokens.clear();
    }
  }

  void declare_registers() {
    const bool wide = tokens[0].ends_with("64") || tokens[1].ends_with("64");
    for (const string& word : tokens)
      if (in_name(word[0]) && word[0] != '.' && !isdigit(word[0])) scopes[scope].declared[word] = wide;
  }

  bool skip(const char* word) { return next < tokens.size() && tokens[next] == word && ++next; }

  void read_instruction() {
    Instruction in;
    in.source = source;
    for (size_t i = 0; i < tokens.size() && i < 16; ++i) in.text += tokens[i] + " ";
    next = 0;
    try {
      if (skip("@")) in.guard_negated = skip("!"), in.guard = named(tokens[next++]).slot;
      std::istringstream opcode(tokens[next++]);
      for (string word; getline(opcode, word, '.');) in.words.push_back(word);
      if (in.words[0] == "bra") {
        in.flow = Instruction::kBranch;
        jumps.push_back({kernel.code.size(), scope, tokens[next]});
      } else if (in.words[0] == "ret" || in.words[0] == "exit") {
        in.flow = Instruction::kExit;
      } else {
        for (; next < tokens.size(); skip(",")) in.operands.push_back(operand());
        if (!(decode_tensor_memory(in) || decode_tma(in) || decode_memory(in) || decode_synchronisation(in) ||
              decode_tensor_cores(in) || decode_arithmetic(in)))
          in.unsupported();
      }
    } catch (const std::exception& error) {  // only an instruction that runs may fail a launch
      in.act = [message = string(error.what())](Warp&, Lanes) { throw Fault(message); };
    }
    kernel.code.push_back(std::move(in));
  }

  Operand operand() {
    Operand result;
    if (skip("{")) {
      for (; !skip("}"); skip(",")) result.items.push_back(operand());
    } else if (skip("[")) {
      result = operand();
      result.number = skip("+") ? operand().number : 0;
      if (skip(",")) result.items = operand().items;
      skip("]");
    } else {
      const bool negated = skip("!"), minus = skip("-");
      const string word = tokens.at(next++);
      result = isdigit(word[0]) ? constant(minus ? -literal(word) : literal(word)) : named(word);
      result.negated = negated;
      if (skip("|")) result.items = {result, operand()};
    }
    return result;
  }

  static int64_t literal(const string& word) {
    if (word.starts_with("0f") || word.starts_with("0F") || word.starts_with("0d"))
      return std::stoull(word.substr(2), 0, 16);
    if (word.find('.') != string::npos) return std::bit_cast<uint32_t>(std::stof(word));
    return std::stoull(word, 0, 0);
  }

  int new_slots(bool wide) { return (kernel.slots += 1 + wide) - 1 - wide; }

  Operand constant(int64_t value) {
    if (!kernel.constants.contains(value)) kernel.constants[value] = new_slots(true);
    return {.slot = kernel.constants[value], .wide = true, .number = value};
  }

  Operand named(const string& name) {
    if (name == "_") return {};
    const string family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (int s = scope; s >= 0; s = scopes[s].parent) {
      Scope& at = scopes[s];
      if (auto known = at.registers.find(name); known != at.registers.end()) return known->second;
      for (const string& key : {name, family})
        if (at.declared.contains(key))
          return at.registers[name] = {.slot = new_slots(at.declared[key]), .wide = at.declared[key]};
    }
    if (symbols.contains(name)) return constant(symbols[name]);
    if (dynamic_arrays.contains(name)) return constant(kernel.dynamic_start);
    static const std::regex special(R"(%(n?(tid|ctaid)\.[xyz]|laneid))");
    if (!std::regex_match(name, special)) throw Fault("the simulator lacks " + name);
    if (!kernel.specials.contains(name)) kernel.specials[name] = new_slots(false);
    return {.slot = kernel.specials[name]};
  }
};

}  // namespace

std::unique_ptr<Kernel> parse(const string& ptx, const string& name) {
  auto kernel = std::make_unique<Kernel>();
  kernel->name = name;
  Parser(ptx, *kernel);
  return kernel;
}
