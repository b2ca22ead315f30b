package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.loadEngineClass;

/** Callbacks for a driver's {@code HeartbeatReceiver}. They remove the executors of a dead node. */
public final class SparkLivenessHook {
    private static final String TIMEOUT_KEY = "spark.statestore.detectionSeconds";

    private static LivenessProber prober;

    private SparkLivenessHook() {}

    public static synchronized void onExecutorAdded(Object receiver, Object event) {
        try {
            Object context = getField(receiver, "org$apache$spark$HeartbeatReceiver$$sc");
            Object settings = callMethod(context, "conf");
            if (!(Boolean) callMethod(settings, "contains", TIMEOUT_KEY)) {
                return;
            } else if (prober == null) {
                prober = LivenessProber.start(Integer.parseInt((String) callMethod(settings, "get", TIMEOUT_KEY)));
            }
            String executorId = (String) callMethod(event, "executorId");
            String host = (String) callMethod(callMethod(event, "executorInfo"), "executorHost");
            prober.addWorker(executorId, host, reason -> removeExecutor(context, executorId, reason));
        } catch (Throwable failure) {
            Agent.status.recordError("could not probe an executor: " + failure);
        }
    }

    public static synchronized void onExecutorRemoved(Object executorId) {
        if (prober != null) {
            prober.removeWorker(executorId);
        }
    }

    /** Performs the same two steps as Spark does when an executor's heartbeats time out. */
    private static void removeExecutor(Object context, String executorId, String reason)
            throws ReflectiveOperationException {
        Object lossReason = callMethod(getScalaObject(context, "org.apache.spark.scheduler.ExecutorProcessLost"),
                "apply", reason, getScalaObject(context, "scala.None"), false);
        callMethod(context, "killAndReplaceExecutor", executorId);
        callMethod(callMethod(context, "schedulerBackend"), "removeExecutor", executorId, lossReason);
    }

    private static Object getScalaObject(Object engineObject, String name) throws ReflectiveOperationException {
        return loadEngineClass(engineObject, name + "$").getField("MODULE$").get(null);
    }
}
