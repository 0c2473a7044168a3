package node

import (
	"fmt"
	"path"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestMemoryIsProtectedAndThrottledUntilThatIsTurnedOff(t *testing.T) {
	f := begin(t)
	configure := func(more string, flags ...string) {
		f.keelson = ""
		f.Must(vm.StartKeelson(f.Ctx, lab.Agent{Config: config + more, ProxyConfig: "mode: ipvs", Flags: flags}))
	}
	f.Cleanup(func() { configure("") })
	configure("memoryReservationPolicy: TieredReservation\nmemoryThrottlingFactor: 0.5\n", "--feature-gates=MemoryQoS=true")

	sharing := newPod("sharing", labtest.Idle, bestEffort())
	sharing.Spec.Resources = new(burstable(amounts("100m", "32Mi"), amounts("500m", "96Mi")))
	pods := f.start(
		newPod("guaranteed", labtest.Idle, guaranteed("500m", "96Mi")),
		newPod("burstable", labtest.Idle, burstable(amounts("200m", "64Mi"), amounts("500m", "128Mi"))), sharing)
	hard, soft, sharing := pods[0], pods[1], pods[2]
	bytes, tier := func(mebibytes int) string { return fmt.Sprint(mebibytes * mebibyte) }, path.Dir(slice(soft))
	f.checkLasting("at the start", files{
		kubepods + "/memory.min": bytes(192), kubepods + "/memory.low": bytes(96), tier + "/memory.low": bytes(96),
		slice(hard) + "/memory.min": bytes(96), scope(hard) + "/memory.min": bytes(96), scope(hard) + "/memory.high": "max",
		slice(soft) + "/memory.low": bytes(64), scope(soft) + "/memory.low": bytes(64),
		slice(soft) + "/memory.high": "max", scope(soft) + "/memory.high": bytes(96),
		slice(sharing) + "/memory.high": bytes(64), scope(sharing) + "/memory.high": "max",
	})

	resize := func(request string, want files) {
		patch := fmt.Appendf(nil, `{"spec":{"containers":[{"name":"app","resources":{"requests":{"memory":%q}}}]}}`, request)
		_, err := f.Pods.Patch(f.Ctx, soft.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "resize")
		f.Must(err)
		for name, value := range want {
			f.eventually(name+" to be "+value, func() error {
				got := f.read(name)
				return labtest.Want(got == value, "it is %s", got)
			})
		}
		f.checkLasting("with a request of "+request, want)
	}
	resize("32Mi", files{
		tier + "/memory.low": bytes(64), slice(soft) + "/memory.low": bytes(32),
		scope(soft) + "/memory.low": bytes(32), scope(soft) + "/memory.high": bytes(80),
	})
	configure("")
	resize("48Mi", files{
		kubepods + "/memory.min": "0", kubepods + "/memory.low": "0", tier + "/memory.low": "0",
		scope(soft) + "/memory.high": "max", slice(sharing) + "/memory.high": "max",
	})
	f.AssertUndisturbed(soft)
}
