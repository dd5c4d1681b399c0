package blackbox

import (
	"slices"

	"github.com/gpucomm/gpucomm/comm"
)

// Report has what tests read of the JSON of gpucomm info, of gpucomm check and of [NewModule]'s program.
type Report struct {
	OK, Staged   bool
	Ranks, Nodes int
	BuildTags    []string `json:"build_tags"`
	Settings     []comm.Setting
}

// Setting returns the setting of that name, or the zero value.
func (r Report) Setting(name string) comm.Setting {
	if i := slices.IndexFunc(r.Settings, func(s comm.Setting) bool { return s.Name == name }); i >= 0 {
		return r.Settings[i]
	}
	return comm.Setting{}
}
