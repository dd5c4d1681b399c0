// Package clustertest has the tests of package comm under real MPI launchers, on one node and on
// several that are made of network namespaces.
//
// GPUCOMM_TEST_MPI chooses among them: a list of openmpi4, mpich4, openmpi5, mpich5, and tiered for
// the tests on several nodes. Without it all run.
package clustertest
