// Package stresstest holds the tests that run random programs on real processes while ranks are killed,
// stopped and cancelled. They are short and seeded by default, and whole with -long:
//
//	go test ./internal/testing/stresstest -v -timeout 0 -run TestKills -long
//
// The flag -seed picks other programs, and -share runs a fraction of a whole trial.
package stresstest
