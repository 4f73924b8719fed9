// A kernel as parsed from PTX. Every operand is a register: constants and special registers are filled in at launch.
#pragma once
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using Lanes = uint32_t;
struct Warp;
using Action = std::function<void(Warp&, Lanes)>;

struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Operand {
  int slot = 0;  // 32 lanes of 32 bits; a wide register also has the next slot. Slot 0 takes what is thrown away.
  bool wide = false, negated = false;
  int64_t number = 0;          // a constant's value, or an address's offset
  std::vector<Operand> items;  // of a vector, of `a|b`, or the coordinates in an address

  std::vector<Operand> all() const { return items.empty() ? std::vector{*this} : items; }
};

struct Instruction {
  enum Flow { kNext, kBranch, kExit };
  Action act;
  std::function<bool(Warp&, Lanes)> ready;  // if set, the lanes wait until it holds
  Flow flow = kNext;
  bool collective = false;  // the whole warp runs it together
  bool yields = false;      // other warps and blocks get a turn after it
  bool free = false;        // it leaves no machine instruction, as a move between registers mostly does
  int guard = 0, target = 0;
  bool guard_negated = false;
  uint64_t runs = 0;

  std::vector<std::string> words;  // the opcode and its modifiers
  std::vector<Operand> operands;
  std::string text, source;

  bool has(const std::string& word) const;
  bool has_prefix(const std::string& prefix) const;
  std::vector<std::string> types() const;
  [[noreturn]] void unsupported() const { throw Fault("the simulator lacks this instruction"); }
};

struct Kernel {
  struct Parameter {
    int offset, bytes;
  };
  static constexpr int kSharedBase = 1024;  // the driver keeps the first KiB

  std::string name;
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  alignas(128) char arguments[4096];
  int argument_bytes = 0, slots = 2;
  int static_shared = 0, dynamic_start = kSharedBase, most_dynamic_shared = 48 * 1024;
  int required_threads = 0, most_threads = 1024;
  std::map<int64_t, int> constants;
  std::map<std::string, int> specials;
};

std::unique_ptr<Kernel> parse(const std::string& ptx, const std::string& name);

// Each gives the instruction its action, or returns false if it belongs to another file.
bool decode_arithmetic(Instruction&);
bool decode_memory(Instruction&);
bool decode_synchronisation(Instruction&);
bool decode_tensor_cores(Instruction&);
bool decode_tma(Instruction&);
bool decode_tensor_memory(Instruction&);
