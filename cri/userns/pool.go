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

// subIDUser is the account whose subordinate IDs, if it has any, pods are confined to.
const subIDUser = "kubelet"

// choosePool returns the IDs to allocate from: the delegated ones or, if there are none, all above the host's own.
func choosePool(delegated idRange, idsPerPod int64, maxPods int) (idRange, error) {
	if idsPerPod < defaultIDsPerPod || idsPerPod%defaultIDsPerPod != 0 || idsPerPod > math.MaxUint32 {
		return idRange{}, fmt.Errorf("idsPerPod is %d; it must be a positive multiple of %d that fits in 32 bits", idsPerPod, defaultIDsPerPod)
	}
	pool := delegated
	switch {
	case pool == idRange{}:
		pool = idRange{idsPerPod, 1 << 32}
	case pool.first < idsPerPod || pool.first%idsPerPod != 0 || pool.length%idsPerPod != 0:
		return idRange{}, fmt.Errorf("/etc/subuid: the start (%d) and count (%d) for user %s must be positive multiples of idsPerPod (%d)", pool.first, pool.length, subIDUser, idsPerPod)
	}
	// The kernel refuses a mapping that includes the last ID, which means "none".
	count := (min(pool.end(), math.MaxUint32) - pool.first) / idsPerPod
	if count < int64(max(maxPods, 1)) {
		return idRange{}, fmt.Errorf("the host IDs from %d give %d pods %d IDs each, but maxPods is %d; see /etc/subuid and idsPerPod", pool.first, count, idsPerPod, maxPods)
	}
	return idRange{pool.first, count * idsPerPod}, nil
}

// delegatedIDs returns the subordinate IDs of subIDUser, or the zero idRange.
func delegatedIDs() (idRange, error) {
	account, err := user.Lookup(subIDUser)
	if _, unknown := errors.AsType[user.UnknownUserError](err); unknown || errors.Is(err, fs.ErrNotExist) {
		return idRange{}, nil
	}
	if err != nil {
		return idRange{}, fmt.Errorf("look up user %s: %w", subIDUser, err)
	}
	return readDelegation("/etc/subuid", "/etc/subgid", account.Uid)
}

func readDelegation(subuid, subgid, userID string) (idRange, error) {
	users, usersErr := readSubIDs(subuid, userID)
	groups, groupsErr := readSubIDs(subgid, userID)
	if err := errors.Join(usersErr, groupsErr); err != nil {
		return idRange{}, err
	}
	if users != groups {
		return idRange{}, fmt.Errorf("%s and %s must give user %s the same range", subuid, subgid, subIDUser)
	}
	return users, nil
}

// readSubIDs finds the line of subIDUser, by name or number, in a subuid(5) file.
func readSubIDs(path, userID string) (idRange, error) {
	data, err := textfile.Read(path, maxFileSize)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return idRange{}, err
	}
	var found idRange
	for i, line := range strings.Split(string(data), "\n") {
		name, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		if name != subIDUser && name != userID {
			continue
		}
		start, count, _ := strings.Cut(rest, ":")
		first, firstErr := strconv.ParseUint(start, 10, 32)
		length, lengthErr := strconv.ParseUint(count, 10, 32)
		switch {
		case firstErr != nil || lengthErr != nil || length == 0:
			return idRange{}, fmt.Errorf("%s: line %d: want %s:START:COUNT", path, i+1, name)
		case found != idRange{}:
			return idRange{}, fmt.Errorf("%s: line %d: user %s may have only one range", path, i+1, subIDUser)
		}
		found = idRange{int64(first), int64(length)}
	}
	return found, nil
}
