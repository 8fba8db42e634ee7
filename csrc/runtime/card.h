// What planning needs to know of a GPU, and PyTorch does not say.
#pragma once

namespace vk {

struct Card {
  int built_for;     // ten times the compute capability of the portable code that it runs; 0 if there is none
  int shared_bytes;  // the most that a block can have
};

Card describe_card(int device);

}  // namespace vk
