//go:build nocuda

package nvml

import "errors"

// Query fails in this build.
func Query() (Topology, error) {
	return Topology{}, errors.New("nvml: GPU topology needs a build without the tag nocuda")
}
