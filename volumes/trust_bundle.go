package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

func trustBundleSource(p *v1.ClusterTrustBundleProjection) source {
	s := source{requiredPaths: []string{p.Path}, unsupportedField: fieldIf(p.User != nil, "clusterTrustBundle.user")}
	s.fetch = func(ctx context.Context, v *Volumes, r request) (fetched, error) {
		if v.options.Gates.TurnedOff("ClusterTrustBundleProjection") {
			return fetched{}, errors.New("the feature gate ClusterTrustBundleProjection is off on this node")
		}
		all, err := v.options.Objects.TrustBundles(ctx, r.pod)
		pod, volume := r.pod, r.volume.Name
		// The bundles are merged for each write and check, so that memory holds only the list that all pods share.
		return fetched{addFiles: func(b *payloadBuilder, mode fs.FileMode) error {
			anchors, err := trustAnchors(p, all)
			if err != nil {
				return err
			}
			return b.add(p.Path, tokenFile(pod, volume, anchors, mode))
		}}, err
	}
	return s
}

// trustAnchors returns the distinct certificates of the bundles that a source selects. Their order
// depends on nothing else, so a restart rewrites no file.
func trustAnchors(p *v1.ClusterTrustBundleProjection, all []*certificatesv1.ClusterTrustBundle) (string, error) {
	selector, err := metav1.LabelSelectorAsSelector(p.LabelSelector) // nil selects nothing
	if err != nil {
		return "", fmt.Errorf("the labelSelector for file %q: %w", p.Path, err)
	}
	var selected []string
	for _, bundle := range all {
		if p.Name != nil && *p.Name == bundle.Name ||
			p.SignerName != nil && *p.SignerName == bundle.Spec.SignerName && selector.Matches(labels.Set(bundle.Labels)) {
			selected = append(selected, bundle.Spec.TrustBundle)
		}
	}
	switch signer := ptr.Deref(p.SignerName, ""); {
	case len(selected) == 1:
		return selected[0], nil
	case len(selected) > 1 || ptr.Deref(p.Optional, false):
		return mergeAnchors(selected), nil
	case p.Name != nil:
		return "", fmt.Errorf("ClusterTrustBundle %q not found", *p.Name)
	case p.LabelSelector == nil:
		return "", fmt.Errorf("no ClusterTrustBundle of signer %q is selected: there is no labelSelector, and only an empty one selects all", signer)
	default:
		return "", fmt.Errorf("no ClusterTrustBundle of signer %q matches the labelSelector {%s}", signer, selector)
	}
}

// mergeAnchors joins lists of plain PEM blocks into one that is sorted and has no repeats.
func mergeAnchors(bundles []string) string {
	var anchors []string
	for _, bundle := range bundles {
		anchors = slices.AppendSeq(anchors, strings.SplitAfterSeq(bundle, "-----END CERTIFICATE-----\n"))
	}
	slices.Sort(anchors)
	return strings.Join(slices.Compact(anchors), "")
}
