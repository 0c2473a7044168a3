package cgroup

import (
	"fmt"
	"strconv"
)

// A setting is one write to a control file.
type setting struct {
	controller, file, value string
}

// A pageSize is a huge page size that the hugetlb controller has files for.
type pageSize struct {
	bytes    int64
	label    string // as in the files' names: 2MB
	reserved bool   // whether reservations have a limit too, as from Linux 5.7
}

// settings returns the writes that apply a resourceConfig on cgroup v1 or v2.
func settings(config resourceConfig, v2 bool, sizes []pageSize) []setting {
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
	case config.shares != 0 && v2:
		add("cpu", "cpu.weight", text(weight(config.shares)))
	case config.shares != 0:
		add("cpu", "cpu.shares", text(config.shares))
	}
	switch {
	case config.quota != 0 && v2:
		add("cpu", "cpu.max", text(config.quota)+" "+text(config.period))
	case config.quota != 0:
		add("cpu", "cpu.cfs_period_us", text(config.period))
		add("cpu", "cpu.cfs_quota_us", text(config.quota))
	}
	if config.memory != 0 {
		add("memory", memoryFile, text(config.memory))
	}
	if config.pids == unlimited {
		add("pids", "pids.max", "max") // on cgroup v1 too
	} else if config.pids != 0 {
		add("pids", "pids.max", text(config.pids))
	}
	if config.hugePages == nil {
		return all
	}
	for _, size := range sizes {
		add("hugetlb", fmt.Sprintf("hugetlb.%s.%s", size.label, pagesFile), text(config.hugePages[size.bytes]))
		if size.reserved {
			add("hugetlb", fmt.Sprintf("hugetlb.%s.rsvd.%s", size.label, pagesFile), text(config.hugePages[size.bytes]))
		}
	}
	return all
}
