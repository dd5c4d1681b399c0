//go:build race

package testenv

// Racing is true under the race detector, which makes pools drop what they hold, and so code allocate.
const Racing = true
