/* A tensor, as the headers for other libraries' interfaces take it. */
#ifndef FULMEN_TENSOR_H_
#define FULMEN_TENSOR_H_

#include "fulmen/fulmen.h"

/* Absent if zeroed. `layout.unaligned` is not read. */
typedef struct fulmen_tensor {
  fulmen_layout layout;
  void* data;
} fulmen_tensor;

#endif /* FULMEN_TENSOR_H_ */
