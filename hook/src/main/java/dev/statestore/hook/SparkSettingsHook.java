package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

/** Applies the settings that cannot be passed through Spark's configuration mechanisms. */
public final class SparkSettingsHook {
    private SparkSettingsHook() {}

    /**
     * Returns {@code sqlConfs} with the RocksDB settings added. They need memory that only a mutated executor pod has,
     * so the driver cannot distribute them to all executors.
     */
    public static Object applyExecutorSettings(Object sqlConfs) {
        return applySettings(sqlConfs, "updated");
    }

    public static void applyDriverSettings(Object sparkConf) {
        applySettings(sparkConf, "set");
        applyConditionalDefaults(sparkConf);
    }

    /** STATESTORE_SPARK_CONF_IF holds a boolean key, then the defaults that apply if that key is true. */
    private static void applyConditionalDefaults(Object sparkConf) {
        try {
            String[] entries = Agent.splitEnvironmentVariable("STATESTORE_SPARK_CONF_IF");
            if (entries.length > 0 && (Boolean) callMethod(sparkConf, "getBoolean", entries[0], false)) {
                for (int index = 1; index < entries.length; index++) {
                    callMethod(sparkConf, "setIfMissing", (Object[]) entries[index].split("=", 2));
                }
            }
        } catch (Throwable failure) {
            Agent.status.recordError("could not apply STATESTORE_SPARK_CONF_IF: " + failure);
        }
    }

    private static Object applySettings(Object original, String setter) {
        try {
            // The defaults depend on each other, so none applies if the job sets any key in
            // STATESTORE_SPARK_CONF_UNLESS.
            boolean hasUserSetting = false;
            for (String key : Agent.splitEnvironmentVariable("STATESTORE_SPARK_CONF_UNLESS")) {
                hasUserSetting |= (Boolean) callMethod(original, "contains", key);
            }
            Object settings = hasUserSetting ? original : applyVariable(original, setter, "STATESTORE_SPARK_CONF");
            return applyVariable(settings, setter, "STATESTORE_SPARK_WRITTEN");
        } catch (Throwable failure) {
            Agent.status.recordError("could not apply the Spark settings: " + failure);
            return original;
        }
    }

    private static Object applyVariable(Object settings, String setter, String variable)
            throws ReflectiveOperationException {
        for (String setting : Agent.splitEnvironmentVariable(variable)) {
            settings = callMethod(settings, setter, (Object[]) setting.split("=", 2));
        }
        return settings;
    }
}
