package service

import (
	"errors"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// Omissions are the parts of Services that the feature gates leave out.
type Omissions struct {
	ExternalIPs, NodeHints bool
	// LabelledHeadless leaves out a Service that has both a cluster IP and the label of a headless one.
	LabelledHeadless bool
}

// from returns what is served of a Service, with a problem for each address that is not.
func (o Omissions) from(whole *spec) *spec {
	s := *whole
	switch {
	case o.LabelledHeadless && s.labelledHeadless:
		s.clusterIPs, s.problems = nil, []error{errors.New("it has the label " + v1.IsHeadlessService + ", so this release does not serve it")}
	case o.ExternalIPs && len(s.externalIPs) > 0:
		s.externalIPs = nil
		s.problems = append(slices.Clip(s.problems), errors.New("its external IPs are not served, since the feature gate AllowServiceExternalIPs is off"))
	}
	return &s
}
