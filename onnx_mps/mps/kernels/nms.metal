// Greedy non-maximum suppression. One threadgroup serves one class of one batch, and takes its candidates, best first,
// a block at a time. In parallel, each is tested against the boxes kept so far and against those before it in the
// block; one thread then settles the block from those bit masks.

constant constexpr uint BLOCK = 256;
constant constexpr uint WORDS = BLOCK / 32;

struct Box {
  float low_x;
  float low_y;
  float high_x;
  float high_y;
};

inline Box read_box(device const float* values, bool centered) {
  const float a = values[0], b = values[1], c = values[2], d = values[3];
  Box box;
  box.low_x = centered ? a - 0.5f * c : min(a, c);
  box.low_y = centered ? b - 0.5f * d : min(b, d);
  box.high_x = centered ? a + 0.5f * c : max(a, c);
  box.high_y = centered ? b + 0.5f * d : max(b, d);
  return box;
}

inline Box staged_box(threadgroup const float* staged, uint index) {
  Box box;
  box.low_x = staged[4 * index];
  box.low_y = staged[4 * index + 1];
  box.high_x = staged[4 * index + 2];
  box.high_y = staged[4 * index + 3];
  return box;
}

inline void stage_box(threadgroup float* staged, uint index, Box box) {
  staged[4 * index] = box.low_x;
  staged[4 * index + 1] = box.low_y;
  staged[4 * index + 2] = box.high_x;
  staged[4 * index + 3] = box.high_y;
}

inline float area(Box box) {
  return (box.high_x - box.low_x) * (box.high_y - box.low_y);
}

inline bool overlaps(Box a, Box b, float threshold) {
  const float width = min(a.high_x, b.high_x) - max(a.low_x, b.low_x);
  const float height = min(a.high_y, b.high_y) - max(a.low_y, b.low_y);
  if (!(width > 0.0f && height > 0.0f)) {
    return false;
  }
  const float common = width * height;
  return common / (area(a) + area(b) - common) > threshold;
}

// `sizes` holds the number of classes, of boxes, and of results per class.
kernel void nms(
    device long* selected [[buffer(0)]],
    device const float* boxes [[buffer(1)]],
    device const float* sorted_scores [[buffer(2)]],
    device const long* order [[buffer(3)]],
    constant long* sizes [[buffer(4)]],
    constant long& centered [[buffer(5)]],
    constant float& iou_threshold [[buffer(6)]],
    constant long& filters [[buffer(7)]],
    constant float& score_threshold [[buffer(8)]],
    uint group [[threadgroup_position_in_grid]],
    uint lane [[thread_position_in_threadgroup]]) {
  threadgroup float staged[4 * BLOCK];
  threadgroup uint masks[WORDS * BLOCK];
  threadgroup uint alive[BLOCK];
  threadgroup uint slots[BLOCK];
  threadgroup uint settled[1];

  const uint count = uint(sizes[1]);
  const uint limit = uint(sizes[2]);
  device const float* batch_boxes = boxes + long(group / uint(sizes[0])) * count * 4;
  device const float* scores = sorted_scores + long(group) * count;
  device const long* indices = order + long(group) * count;
  device long* results = selected + long(group) * limit;

  uint kept = 0;
  for (uint first = 0; first < count && kept < limit; first += BLOCK) {
    if (filters != 0 && scores[first] <= score_threshold) {
      break;
    }
    const uint rank = min(first + lane, count - 1);
    const Box mine = read_box(batch_boxes + 4 * indices[rank], centered != 0);
    bool survives = first + lane < count && (filters == 0 || scores[rank] > score_threshold);

    for (uint done = 0; done < kept; done += BLOCK) {
      const uint tile = min(BLOCK, kept - done);
      if (lane < tile) {
        stage_box(staged, lane, read_box(batch_boxes + 4 * results[done + lane], centered != 0));
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      for (uint i = 0; i < tile && survives; ++i) {
        survives = !overlaps(mine, staged_box(staged, i), iou_threshold);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    stage_box(staged, lane, mine);
    alive[lane] = survives ? 1u : 0u;
    slots[lane] = limit;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint word = 0; word < WORDS; ++word) {
      uint mask = 0;
      for (uint i = 32 * word; survives && i < min(32 * word + 32, lane); ++i) {
        if (alive[i] != 0 && overlaps(mine, staged_box(staged, i), iou_threshold)) {
          mask |= 1u << (i & 31u);
        }
      }
      masks[lane * WORDS + word] = mask;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (lane == 0) {
      uint chosen[WORDS] = {0, 0, 0, 0, 0, 0, 0, 0};
      uint total = kept;
      for (uint word = 0; word < WORDS; ++word) {
        uint latest = 0;
        for (uint i = 32 * word; i < 32 * word + 32 && total < limit; ++i) {
          if (alive[i] == 0) {
            continue;
          }
          uint conflicts = masks[i * WORDS + word] & latest;
          for (uint earlier = 0; earlier < WORDS; ++earlier) {
            conflicts |= masks[i * WORDS + earlier] & chosen[earlier];
          }
          if (conflicts == 0) {
            latest |= 1u << (i & 31u);
            slots[i] = total++;
          }
        }
        chosen[word] = latest;
      }
      settled[0] = total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    kept = settled[0];
    if (slots[lane] < limit) {
      results[slots[lane]] = indices[rank];
    }
    threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
  }

  for (uint slot = kept + lane; slot < limit; slot += BLOCK) {
    results[slot] = -1;
  }
}
