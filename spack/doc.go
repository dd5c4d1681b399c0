// Package spack tests the Spack repository in spack_repo/gpucomm. Where spack is on the PATH, it also
// concretizes, installs and loads the recipe.
package spack
