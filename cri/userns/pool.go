package userns

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os/user"
	"strconv"
	"strings"

	"keelson/internal/textfile"
)

// owner is the account whose subordinate IDs, if it has any, pods are confined to.
const owner = "kubelet"

// choosePool returns the IDs to hand out: the delegated ones, or if there are
// none, all but the host's own.
func choosePool(delegated span, idsPerPod int64, maxPods int) (span, error) {
	if idsPerPod < unit || idsPerPod%unit != 0 || idsPerPod > math.MaxUint32 {
		return span{}, fmt.Errorf("idsPerPod is %d; it must be a positive multiple of %d that fits in 32 bits", idsPerPod, unit)
	}
	pool := delegated
	switch {
	case pool == span{}:
		pool = span{idsPerPod, 1 << 32}
	case pool.first < idsPerPod || pool.first%idsPerPod != 0 || pool.length%idsPerPod != 0:
		return span{}, fmt.Errorf("/etc/subuid: the start (%d) and count (%d) for user %s must be positive multiples of idsPerPod (%d)", pool.first, pool.length, owner, idsPerPod)
	}
	// The kernel refuses a mapping that includes the last ID, which means "none".
	slots := (min(pool.end(), math.MaxUint32) - pool.first) / idsPerPod
	if slots < int64(max(maxPods, 1)) {
		return span{}, fmt.Errorf("the host IDs from %d give %d pods %d IDs each, but maxPods is %d; see /etc/subuid and idsPerPod", pool.first, slots, idsPerPod, maxPods)
	}
	return span{pool.first, slots * idsPerPod}, nil
}

// delegatedIDs returns the owner's subordinate IDs, or the zero span.
func delegatedIDs() (span, error) {
	account, err := user.Lookup(owner)
	if _, unknown := errors.AsType[user.UnknownUserError](err); unknown || errors.Is(err, fs.ErrNotExist) {
		return span{}, nil
	}
	if err != nil {
		return span{}, fmt.Errorf("look up user %s: %w", owner, err)
	}
	return readDelegation("/etc/subuid", "/etc/subgid", account.Uid)
}

func readDelegation(subuid, subgid, ownerID string) (span, error) {
	users, usersErr := readSubIDs(subuid, ownerID)
	groups, groupsErr := readSubIDs(subgid, ownerID)
	if err := errors.Join(usersErr, groupsErr); err != nil {
		return span{}, err
	}
	if users != groups {
		return span{}, fmt.Errorf("%s and %s must give user %s the same range", subuid, subgid, owner)
	}
	return users, nil
}

// readSubIDs finds the owner's line, by name or number, in a subuid(5) file.
func readSubIDs(path, ownerID string) (span, error) {
	data, err := textfile.Read(path, maxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return span{}, nil
	}
	if err != nil {
		return span{}, err
	}
	var found span
	for i, line := range strings.Split(string(data), "\n") {
		name, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		if name != owner && name != ownerID {
			continue
		}
		start, count, _ := strings.Cut(rest, ":")
		first, firstErr := strconv.ParseUint(start, 10, 32)
		length, lengthErr := strconv.ParseUint(count, 10, 32)
		switch {
		case firstErr != nil || lengthErr != nil || length == 0:
			return span{}, fmt.Errorf("%s: line %d: want %s:START:COUNT", path, i+1, name)
		case found != span{}:
			return span{}, fmt.Errorf("%s: line %d: user %s may have only one range", path, i+1, owner)
		}
		found = span{int64(first), int64(length)}
	}
	return found, nil
}
