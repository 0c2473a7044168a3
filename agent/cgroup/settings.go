package cgroup

import (
	"fmt"
	"strconv"
)

// A setting is one write to a control file.
type setting struct {
	controller, file, value string
}

// A pageSize is a size of huge page that the hugetlb controller has files for.
type pageSize struct {
	bytes    int64
	label    string // as in the files' names: 2MB
	reserved bool   // whether reservations have a limit too, as from Linux 5.7
}

// settings spells limits in the files of one cgroup version.
func settings(l limits, v2 bool, sizes []pageSize) []setting {
	none, memoryFile, pagesFile := "-1", "memory.limit_in_bytes", "limit_in_bytes"
	if v2 {
		none, memoryFile, pagesFile = "max", "memory.max", "max"
	}
	text := func(n int64) string {
		if n == unlimited {
			return none
		}
		return strconv.FormatInt(n, 10)
	}
	var all []setting
	add := func(controller, file, value string) { all = append(all, setting{controller, file, value}) }
	switch {
	case l.shares != 0 && v2:
		add("cpu", "cpu.weight", text(weight(l.shares)))
	case l.shares != 0:
		add("cpu", "cpu.shares", text(l.shares))
	}
	switch {
	case l.quota != 0 && v2:
		add("cpu", "cpu.max", text(l.quota)+" "+text(l.period))
	case l.quota != 0:
		add("cpu", "cpu.cfs_period_us", text(l.period))
		add("cpu", "cpu.cfs_quota_us", text(l.quota))
	}
	if l.memory != 0 {
		add("memory", memoryFile, text(l.memory))
	}
	if l.pids == unlimited {
		add("pids", "pids.max", "max") // on cgroup v1 too
	} else if l.pids != 0 {
		add("pids", "pids.max", text(l.pids))
	}
	if l.hugePages == nil {
		return all
	}
	for _, size := range sizes {
		add("hugetlb", fmt.Sprintf("hugetlb.%s.%s", size.label, pagesFile), text(l.hugePages[size.bytes]))
		if size.reserved {
			add("hugetlb", fmt.Sprintf("hugetlb.%s.rsvd.%s", size.label, pagesFile), text(l.hugePages[size.bytes]))
		}
	}
	return all
}
