# The one definition of the native build. fusedtp/native/builder.py finds torch and nvcc, and passes them in.
cmake_minimum_required(VERSION 3.26)
project(fusedtp LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder of the torch package")
set(PYTHON_INCLUDE "" CACHE PATH "The folder that holds Python.h")
set(CUTLASS_INCLUDE "" CACHE PATH "CUTLASS's headers, for the fused GEMM. Optional")
set(CUTLASS_VERSION "" CACHE STRING "Their version")
option(FUSEDTP_CUDA "Compile the CUDA kernels" OFF)
if(NOT EXISTS "${TORCH_ROOT}/include/ATen")
  message(FATAL_ERROR "TORCH_ROOT is not a torch package. Build with: python -m fusedtp build")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON) # torch is imported first, so its libraries are loaded already

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_include_directories(settings SYSTEM INTERFACE "${TORCH_ROOT}/include" "${PYTHON_INCLUDE}")
target_compile_options(settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

# at::parallel_for is a header template: without this flag it would run on one thread. The runtime is torch's.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-fopenmp HAVE_OPENMP)
if(HAVE_OPENMP)
  target_compile_options(settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
else()
  message(WARNING "This compiler has no OpenMP: the CPU kernels will use one thread.")
endif()

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*.cpp csrc/cost/*.cpp csrc/transport/*.cpp csrc/schedules/*.cpp csrc/kernels/*.cpp)
add_library(_C MODULE ${SOURCES} csrc/kernels/cpu/dispatch.cpp csrc/kernels/cpu/sum_pieces.cpp)
set_target_properties(_C PROPERTIES PREFIX "" SUFFIX ".so")
target_precompile_headers(_C PRIVATE <ATen/ATen.h>)
target_link_directories(_C PRIVATE "${TORCH_ROOT}/lib")
target_link_libraries(_C PRIVATE settings c10 torch_cpu torch_python)

# at::vec uses an instruction set only where these macros say so. kernels/cpu/dispatch.cpp picks one at run time.
function(add_cpu_kernels capability)
  add_library(cpu_${capability} OBJECT csrc/kernels/cpu/norm_rows.cpp csrc/kernels/cpu/softmax_rows.cpp)
  target_compile_definitions(cpu_${capability} PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(cpu_${capability} PRIVATE ${ARGN})
  target_link_libraries(cpu_${capability} PRIVATE settings)
  target_link_libraries(_C PRIVATE cpu_${capability})
  target_compile_definitions(_C PRIVATE FUSEDTP_${capability})
endfunction()
add_cpu_kernels(DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(AVX2 -mavx2 -mfma -mf16c)
endif()

if(FUSEDTP_CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh "${PROJECT_SOURCE_DIR}/csrc/kernels/fused/keep_report.sh")
  # A checkout's tests run the PTX. This spelling of --keep is the one that ccache leaves to nvcc: a hit has no PTX.
  if(EXISTS "${PROJECT_SOURCE_DIR}/tests")
    add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--save-temps>)
  endif()
  file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/kernels/cuda/*.cu)
  add_library(cuda_kernels STATIC ${CUDA_SOURCES})
  target_include_directories(cuda_kernels PRIVATE csrc)
  target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(_C PRIVATE FUSEDTP_CUDA="${CMAKE_CUDA_COMPILER_VERSION}"
                                        FUSEDTP_ARCHITECTURES="$<JOIN:${CMAKE_CUDA_ARCHITECTURES}, >")
  target_link_libraries(_C PRIVATE cuda_kernels c10_cuda)
endif()

if(FUSEDTP_CUDA AND CUTLASS_INCLUDE)
  file(GLOB FUSED_SOURCES CONFIGURE_DEPENDS csrc/kernels/fused/*.cu)
  add_library(fused_gemm STATIC ${FUSED_SOURCES})
  set_target_properties(fused_gemm PROPERTIES CUDA_ARCHITECTURES 90a-real) # wgmma exists nowhere else
  target_include_directories(fused_gemm PRIVATE csrc)
  target_include_directories(fused_gemm SYSTEM PRIVATE "${CUTLASS_INCLUDE}")
  target_compile_definitions(fused_gemm PRIVATE NDEBUG) # one assert would serialise every wgmma
  target_compile_options(fused_gemm PRIVATE --expt-relaxed-constexpr -Xptxas=-v)
  target_compile_definitions(_C PRIVATE FUSEDTP_CUTLASS="${CUTLASS_VERSION}")
  target_link_libraries(_C PRIVATE fused_gemm)
endif()
