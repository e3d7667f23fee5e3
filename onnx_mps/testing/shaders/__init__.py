"""A stand-in for Apple's shader compiler: Metal source is compiled as C++ and run on the CPU."""
