package csi

import (
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

func request(mode v1.PersistentVolumeAccessMode, fsType string) Request {
	return Request{
		Volume: &v1.Volume{Name: "data"},
		Pod: &v1.Pod{Spec: v1.PodSpec{
			SecurityContext: &v1.PodSecurityContext{FSGroup: new(int64(7)), SELinuxOptions: &v1.SELinuxOptions{Level: "s0:c1,c2"}},
			Containers:      []v1.Container{{VolumeMounts: []v1.VolumeMount{{Name: "data"}}}},
		}},
		PV: &v1.PersistentVolume{Spec: v1.PersistentVolumeSpec{
			AccessModes:            []v1.PersistentVolumeAccessMode{mode},
			PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{FSType: fsType}},
		}},
	}
}

func TestFSGroupIsAppliedAsTheDriverAsks(t *testing.T) {
	plain, grouping := &driver{}, &driver{capabilities: sets.New(spec.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP)}
	for _, row := range []struct {
		driver   *driver
		policy   storagev1.FSGroupPolicy
		request  Request
		byAgent  bool
		byDriver string
	}{
		{plain, "", request(v1.ReadWriteOnce, "ext4"), true, ""},
		{plain, "", request(v1.ReadWriteOncePod, "ext4"), true, ""},
		{plain, "", request(v1.ReadWriteOnce, ""), false, ""},
		{plain, "", request(v1.ReadWriteMany, "ext4"), false, ""},
		{plain, storagev1.FileFSGroupPolicy, request(v1.ReadWriteMany, ""), true, ""},
		{plain, storagev1.NoneFSGroupPolicy, request(v1.ReadWriteOnce, "ext4"), false, ""},
		{grouping, storagev1.FileFSGroupPolicy, request(v1.ReadWriteOnce, "ext4"), false, "7"},
	} {
		byAgent := row.request.needsFSGroup(row.driver, storagev1.CSIDriverSpec{FSGroupPolicy: &row.policy})
		if byDriver := row.request.capability(row.driver, "").GetMount().GetVolumeMountGroup(); byAgent != row.byAgent || byDriver != row.byDriver {
			t.Errorf("policy %q, %v: by the agent %t, by the driver %q", row.policy, row.request.accessModes(), byAgent, byDriver)
		}
	}
}
