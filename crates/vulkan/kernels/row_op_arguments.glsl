// The arguments of row_op.glsl. Its buffers are offsets in scratch memory, so that they fit beside a matrix's.

struct RowOp {
    uint writes;  // whether this dispatch is the one that writes the row out
    uint first;   // the input; or gates; or attention's vectors; or streams
    uint second;  // the selected rows; or ups; or choices; or attention's maximums and sums; or rotations; or weights;
                  // or each token's output; or each output's rank in its run; or the right of two values
    uint detail;  // attention's tokens, as in heads.comp; or the first four of a slice or a rotation; or what is spread;
                  // or the limit of a cap or a GLU; or the rows that are placed; or a convolution's own weights
    uint base;
    uint kept;    // the row before its norm
    uint floats;
    uint rounded;
    uint int8;
    uint halves;
    float delta_scale;
    float sum_gain;
    float epsilon;
    float gain;
    uvec2 scratch;
    uvec2 weight;
    uvec2 vector;  // biases, experts' scales or sinks, if it is not null
};

#define ROW_OP_ARGUMENTS RowOp row_op;
