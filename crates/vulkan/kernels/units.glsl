// Cooperative matrices. Which lane holds which element is the driver's secret, so whatever goes with a row or a
// column (a scale, an index) is loaded as a matrix of the same type, with a stride of 0.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types : require

#define Left(T) coopmat<T, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right(T) coopmat<T, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Fragment(T) coopmat<T, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor
#define LOAD_FOR_ROWS(fragment, floats, at) coopMatLoad(fragment, floats, at, 0, BY_COLUMN)
#define LOAD_FOR_COLUMNS(fragment, floats, at) coopMatLoad(fragment, floats, at, 0, BY_ROW)
